batchSize: 16
maxBatchDelay: 10
