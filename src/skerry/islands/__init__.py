"""Islands: runs that train one policy together, over slow links. docs/islands.md explains the words.

On an island:    island.py, membership.py, link.py, base_weights.py
On the syncer:   syncer.py, routes.py, merge.py, pool_state.py, pool_audit.py
Between them:    wire.py, tls.py, codec.py, checked_file.py
"""
