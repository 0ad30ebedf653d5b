"""How worker processes begin and end: the fork server, templates and the orderly exit."""
