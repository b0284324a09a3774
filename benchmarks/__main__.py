"""Every comparison with a peer, in one run: ``python -m benchmarks``. It takes a few minutes."""

from benchmarks import embeddings, solver, stages
from benchmarks.instruments import hardware, print_comparisons

if __name__ == "__main__":
    print(hardware())
    for module in (embeddings, solver, stages):
        print_comparisons(module.measure())
