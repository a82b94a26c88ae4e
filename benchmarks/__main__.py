"""Speed and regret together on Hartmann-6 over 100 rounds, beside the peers, on one CPU thread.

python -m benchmarks [--device cuda] [--peers optuna] [--seeds 3]
"""

import argparse

import pandas as pd
import torch
from threadpoolctl import threadpool_limits

from benchmarks.headline import BATCHES, cold_start, our_rows, peer_rows
from benchmarks.peers import PEERS


def main() -> None:
    everyone = [*PEERS, "botorch-batched"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=BATCHES, default="cpu")
    parser.add_argument("--peers", choices=everyone, nargs="+", default=everyone)
    parser.add_argument("--seeds", type=int, default=3, help="runs of each peer")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with threadpool_limits(1):
        rows = list(peer_rows(arguments.peers, arguments.seeds, arguments.device))
        fastest = max(peer["decisions a second"] for peer in rows)
        table = pd.DataFrame([*rows, *our_rows(arguments.device)])
    table.insert(3, "times the fastest peer", table["decisions a second"] / fastest)
    print(table.to_string(index=False, float_format="{:,.4g}".format, na_rep=""))
    print(f"Cold start on {arguments.device}: {cold_start(arguments.device):.1f} s")


if __name__ == "__main__":
    main()
