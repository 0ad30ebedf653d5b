"""What a worker shows of a script: its prints, its log, its slow requests and its profile."""
