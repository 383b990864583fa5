"""`torch_npu_run`: torchrun, where the vendor's has a store that suits very large jobs."""

import argparse
from collections.abc import Sequence

from torch.distributed import run
from torch.distributed.argparse_util import env

__all__ = ["parse_args"]


def parse_args(args: Sequence[str] | None) -> argparse.Namespace:
    parser = run.get_args_parser()
    parser.add_argument(
        "--enable_tiered_parallel_tcpstore", action=env, default="false", help="Has no effect."
    )
    return parser.parse_args(args)


def _main(args: Sequence[str] | None = None) -> None:
    parsed = parse_args(args)
    parsed.rdzv_backend = "static"  # ranks are fixed by --node_rank, as in the vendor's
    run.run(parsed)


if __name__ == "__main__":
    _main()
