"""`abreast tune`."""
