"""Runs a work on a golden's stored inputs and, before one is recorded, studies how far its result can be trusted."""
