"""Removes from gfx11 assembly the dual-issue (VOPD) pairs that can read a stale register.

The hardware may miss the wait for an earlier result when both halves take their first source, or both their second,
from vector registers of the same parity. LLVM stopped forming such pairs in version 24.
"""
