"""The worker's side of its ranks: processes, rendezvous, membership and crash isolation."""
