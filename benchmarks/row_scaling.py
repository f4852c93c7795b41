"""Time knnfast and the approximate baselines on simulated single-cell data of increasing row count."""

import sys

from benchmarks import race
from benchmarks.results import ROW_SCALING_PREFIX
from benchmarks.workloads.approximate import create_approximate_workload, create_single_cell_spec

ROW_COUNTS = (25_000, 50_000, 100_000, 200_000, 400_000, 1_000_000)


def main() -> int:
    parser = race.create_parser(__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=ROW_COUNTS, help="the row counts to measure")
    parser.add_argument(
        "--max-seconds", type=float, default=120, help="abandon a baseline whose projected time is longer"
    )
    options = parser.parse_args()
    workloads = [
        create_approximate_workload(f"{ROW_SCALING_PREFIX}{row_count}", create_single_cell_spec(row_count))
        for row_count in options.rows
    ]
    return race.run_workloads(workloads, options, max_approximate_seconds=options.max_seconds)


if __name__ == "__main__":
    sys.exit(main())
