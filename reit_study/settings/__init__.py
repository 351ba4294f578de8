"""What a study is asked to do: the profiles, and a notebook's parameters."""
