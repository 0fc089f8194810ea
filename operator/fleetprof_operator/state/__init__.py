"""What the operator knows of the fleet: policies, nodes, and each agent's last report."""
