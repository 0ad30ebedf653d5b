"""The `serve` process: HTTP, queues and the supervision of workers. It never imports torch."""
