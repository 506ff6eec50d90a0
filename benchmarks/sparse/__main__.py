"""python -m benchmarks.sparse"""

from benchmarks.sparse.command import main

main()
