"""What keeps saved records whole: checksums, locks, and the rule for replacing a file."""
