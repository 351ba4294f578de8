"""What the paper notebooks stand on: profiles, the store, reports and the runner."""
