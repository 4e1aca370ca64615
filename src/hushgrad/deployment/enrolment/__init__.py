"""From invitations to a manifest that every party has checked, with no key or certificate handed over by people.

1. The coordinator writes an invitation for each party (`invitation.py`). It holds the proposal, the coordinator's
   address, certificate and key, and a secret token that admits one key, once, until it expires.
2. A party applies with its token, its public keys and a commitment to a secret nonce (`applicant.py`). A site adds its
   column names and its rounded size. The coordinator's `Registrar` (`registrar.py`) makes the manifest from these.
3. Each party stores that manifest and everyone's commitments on its disk, and only then reveals its nonce.
4. The fingerprint is a hash of the manifest and all the nonces (`messages.py`). The parties compare it by telephone.

A coordinator who swaps a key must show two parties different manifests. It has to fix all that goes into a party's
fingerprint before it learns that party's nonce, so it cannot search for two manifests whose fingerprints agree. They
agree by luck once in 10^12 invitations (Vaudenay's short authenticated strings, 2005).

Nothing here opens a connection, and nothing here spends any budget.
"""
