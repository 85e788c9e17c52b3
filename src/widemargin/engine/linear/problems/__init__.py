"""The losses, the primal problem and its duality gap."""
