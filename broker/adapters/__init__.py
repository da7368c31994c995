"""The session as other frameworks want their sandboxes."""
