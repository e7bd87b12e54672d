"""The embedding, the softmax and sampling, over a vocabulary that is split between the ranks.

A softmax takes three ops: `best_logit` finds each row's maximum, `softmax_terms` sums the exponentials as integers, and
`logprobs` takes the logarithm. `SplitSoftmax` combines the ranks' results after each of the first two.

A ranking key is an int64 that holds a logit's bits, in an order-preserving form, above 2^31 - 1 - token. So the largest
key names the largest logit, and among equal logits the lowest token. `best` [T] is each row's largest key on any rank.
"""
