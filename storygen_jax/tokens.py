"""Reserved token ids, shared by all vocabularies. Text is never encoded as PAD, BOS or EOS."""

PAD = 0
BOS = 1
EOS = 2
UNK = 3
SEP = 4  # Sentence separator, used when `data.mark_sentences` is true.
RESERVED_TOKEN_COUNT = 5

# The tagger's labels. Like token ids, they start after PAD and BOS.
DROP = 2
KEEP = 3

NEG_INF = -1e9
"""A finite substitute for log(0), which keeps sums and gradients finite."""

MARKERS = ("title", "outline", "story", "context", "ending")
"""The segment types of a causal network, in the order of its marker embeddings."""
