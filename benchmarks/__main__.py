"""The comparisons with peers that are installed: ``python -m benchmarks``. It takes ten minutes."""

from benchmarks import embeddings, solver, stages
from benchmarks.instruments import hardware, print_comparisons

if __name__ == "__main__":
    print(hardware())
    for module in (embeddings, solver, stages):
        print_comparisons(module.measure())
