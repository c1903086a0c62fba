"""What every result can do: show itself, and be saved."""
