# Detects that other processes occupy the cores, as on a server with one process per core.
#
# An OpenMP team finishes only after each of its threads has been scheduled, and the others spin until then. On busy
# cores that takes several time slices, which is far longer than a short job. A team has *stalled* if it took longer
# than the total CPU time of its tasks, so that one thread would have been faster. After a stall, short jobs run on
# one thread for a period that doubles while stalls recur (exponential backoff).
#
# Uses: no other file.

cdef double MIN_STALL_SECONDS = 0.0005  # waking an idle core takes less
cdef double MAX_BACKOFF_SECONDS = 1
cdef double RECOVERY_FACTOR = 8  # a stall is isolated if teams ran normally for this multiple of its duration

# The GIL protects these.
cdef double backoff_seconds = 0, backoff_end = 0, seconds_since_stall = 0
cdef double team_seconds = 0


cpdef void record_team_timing(double end_time, double elapsed_seconds, double task_seconds) noexcept:
    """Update the backoff after a team has finished at `end_time`, on the monotonic clock."""
    global backoff_seconds, backoff_end, seconds_since_stall, team_seconds
    team_seconds += elapsed_seconds
    cdef double stall_seconds = elapsed_seconds - task_seconds
    if stall_seconds < MIN_STALL_SECONDS:
        seconds_since_stall += elapsed_seconds
        return
    if seconds_since_stall > RECOVERY_FACTOR * stall_seconds:
        backoff_seconds = 0
    backoff_seconds = min(max(2 * backoff_seconds, stall_seconds), MAX_BACKOFF_SECONDS)
    backoff_end, seconds_since_stall = end_time + backoff_seconds, 0


def get_backoff_end():
    """Return the time, on the monotonic clock, until which short jobs should run on one thread."""
    return backoff_end


def get_team_seconds():
    """Return the total wall-clock time of all teams so far. The remaining time of a call is its serial part."""
    return team_seconds
