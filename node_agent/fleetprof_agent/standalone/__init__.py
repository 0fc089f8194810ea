"""What commands run on their own host through the agent's code, with no operator."""
