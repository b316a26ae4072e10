"""The ring of ranks, and what each rank does with the messages that go round it."""
