"""Runs each test of rdma-core's suite in a process of its own, which reports its QPs at exit.

After each test it prints a verdict, and waits for a line on standard input.
"""
import os
import sys
import unittest

sys.path[:0] = [".", "tests"]
sys.argv[1:] = ["--dev", "mlx5_0"]
import tests
from args_parser import parser

VERDICTS = {10: "passed", 11: "skipped", 12: "failed"}


def cases(suite):
    for test in suite:
        yield from cases(test) if isinstance(test, unittest.TestSuite) else [test]


parser.parse_args()
os.dup2(1, 2)
for case in cases(unittest.defaultTestLoader.loadTestsFromModule(tests)):
    child = os.fork()
    if child == 0:
        result = unittest.TestResult()
        unittest.TestSuite([case]).run(result)
        sys.exit(12 if not result.wasSuccessful() else 11 if result.skipped else 10)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    print("\nverdict:", case.id(), VERDICTS.get(code, f"ended with {code}"), flush=True)
    sys.stdin.readline()
