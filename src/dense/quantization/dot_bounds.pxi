# Lower and upper bounds on an L2 distance from the integer dot product of two DOT_CODES vectors.
#
# Let x̂ and q̂ be the decoded row and query, n = |x̂|², and s = 2 q̂·x̂ = 2 × both steps × the codes' dot product. With
# the fields of DotQueryTerms, the distance is between
#
#     sqrt(lower + (1 - norm_error) n - s) - e   and   sqrt(upper + upper_norm_factor n - s) + e,
#
# where e is the row's ERROR plus the query's `error`.
#
# Uses: quantization/encoding.pxi.

cdef struct DotQueryTerms:
    float step, error, lower, upper, norm_error, upper_norm_factor


cdef inline DotQueryTerms get_near_query_terms(const EncodedVector* query, float summation_error) noexcept nogil:
    """By the triangle inequality, quantizing the query changes a distance by at most its ERROR."""
    cdef float squared_norm = query.header[NORM_TERM] + query.header[ERROR] * query.header[ERROR]
    return DotQueryTerms(query.header[STEP], query.header[ERROR], squared_norm,
                         squared_norm * (1 + 3 * summation_error), 0, 1 + 3 * summation_error)


cdef inline DotQueryTerms get_far_query_terms(const EncodedVector* query, float squared_norm, float row_norm,
                                              float embedding_error, float summation_error) noexcept nogil:
    """Return tighter terms for a query far from all rows, from its exact squared norm and a typical |x̂|.

    Its quantization error r then enters only through the dot product: |2 r·x̂| <= c n + |r|² / c for any c > 0.
    """
    cdef float residual = query.header[ERROR], c = min(residual / row_norm, <float> 0.5)
    cdef float margin = residual * residual / c * <float> 1.01 + squared_norm * <float> 2.0 ** -19
    return DotQueryTerms(query.header[STEP], embedding_error, squared_norm - margin, squared_norm + margin,
                         c * <float> 1.01, (1 + c * <float> 1.01) * (1 + 3 * summation_error))


cdef inline f32v load_squared_norms(const int32_t* encoded_panel) noexcept nogil:
    """Return n, which encode_dot understates by 0.5 to 1.5 times the summation error."""
    cdef f32v error = load_header(encoded_panel, ERROR)
    return f_fma(error, error, load_header(encoded_panel, NORM_TERM))


cdef inline void compute_dot_bounds(f32v dots, const int32_t* encoded_panel, const DotQueryTerms* query, f32v* lower,
                                    f32v* upper) noexcept nogil:
    cdef f32v error = load_header(encoded_panel, ERROR), squared_norms = load_squared_norms(encoded_panel)
    cdef f32v products = f_mul(f_mul(dots, load_header(encoded_panel, STEP)), f_set(-2 * query.step))
    cdef f32v min_square = f_add(f_fma(squared_norms, f_set(1 - query.norm_error), f_set(query.lower)), products)
    cdef f32v max_square = f_add(f_fma(squared_norms, f_set(query.upper_norm_factor), f_set(query.upper)), products)
    error = f_add(error, f_set(query.error))
    lower[0] = f_sub(f_sqrt(f_max(min_square, f_set(0))), error)
    upper[0] = f_add(f_sqrt(f_max(max_square, f_set(0))), error)
