# Wikipedia articles, about 100M words. A row is a paragraph or a heading.
defaults: [text, _self_]

path: Salesforce/wikitext
subset: wikitext-103-raw-v1
val_split: validation
seq_len: 1024
