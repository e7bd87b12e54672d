"""Checks results that were made elsewhere, by computing them again with the same bits."""

from samesum.verify.results import verify_results
from samesum.verify.verdicts import Mismatch, Unchecked, Verdict

__all__ = ["Mismatch", "Unchecked", "Verdict", "verify_results"]
