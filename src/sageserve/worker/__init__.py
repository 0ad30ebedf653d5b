"""The processes that run models: the fork server and its workers."""
