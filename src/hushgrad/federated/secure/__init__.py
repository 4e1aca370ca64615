"""Secure aggregation (SecAgg) of bounded integer vectors: the server learns the survivors' sum, and who they are.

This is the masking protocol of Bonawitz et al. (2017) on the sparse graph of Bell et al. (2020), for a server that
follows it. The package imports no torch, adds no noise and opens no connection.

Each round has four stages, named for the methods of `SumClient`: advertise, share, mask and reveal. In this package a
"share" is a Shamir secret share, and the "threshold" is how many of them rebuild a secret.

`homomorphic.py` is a second protocol for the same sums, in which a key holder takes the place of the masks.
"""

from hushgrad.federated.secure.client import SumClient
from hushgrad.federated.secure.server import Sum, SumServer
from hushgrad.federated.secure.simulation import simulate_sum
from hushgrad.federated.secure.terms import SumBounds, SumTerms
from hushgrad.federated.secure.transcript import RoundAborted
from hushgrad.federated.secure.wire import MessageError

__all__ = ["MessageError", "RoundAborted", "Sum", "SumBounds", "SumClient", "SumServer", "SumTerms", "simulate_sum"]
