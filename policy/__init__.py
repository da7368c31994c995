"""What may happen: actions, profiles, roots and decisions."""
