# Several sources of data, in fixed proportions.
_target_: lmexp.data.Mix
sources: {} # the sources by name, each with its own `data` keys: `+data@data.sources.web=text data.sources.web.path=web.jsonl`
weights: {} # each source's share of the rows, as in `+data.weights.web=3`. With no weights, the shares are equal. Every source needs a share above 0, here or in one of the `phases`
phases: null # other weights for the first steps, such as `[{until: 1000, weights: {web: 1}}]`
seq_len: auto # the length of a row in every source. `auto` is the longest that a source sets or that its conversations need, or else 128
isolate_documents: null # unless `null`, this value replaces each source's own
streaming: null # unless `null`, this value replaces each source's own
transform: null
val_transform: null
