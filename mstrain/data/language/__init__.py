"""Texts, prompts and chats as the tokens of a published model."""
