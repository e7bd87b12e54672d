"""The bodies of requests and answers, for `samesum serve` and for the batch files of `samesum generate`."""
