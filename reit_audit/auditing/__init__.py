"""`audit`: run the attackers on a defence and its controls, and say in words what they found."""
