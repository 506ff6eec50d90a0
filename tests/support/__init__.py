"""What the tests of several folders share: cases, accuracy rules and ways to reach the kernels."""
