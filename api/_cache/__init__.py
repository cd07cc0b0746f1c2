"""`KVCache`: the keys and values of many sequences, in pages that the runtime owns.

- `pages` says which pages each sequence holds, and `pool` has their contents.
- `store` changes the two together, so that a failure leaves every sequence as it was.
- `attending` turns a query into a paged attention call, and `prefixes` into several if its
  sequences share many pages. `captured` records a step that follows the cache as it grows.
- `kv_cache` is the class that users see. It checks their arguments.
"""
