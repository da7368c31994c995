"""A model of Seatbelt, so that its backend can be tested without a Mac."""
