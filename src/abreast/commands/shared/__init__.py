"""What several commands have in common: options, settings, the suite session, saving and resuming."""
