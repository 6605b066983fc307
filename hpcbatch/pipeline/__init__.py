"""One rank's work.

In the node's task:   rank -> peers, dispatcher, warden, and the desk through which they are called
Under Ray:            driver -> prepare (preparer) -> replica -> feeder -> asker, saver (open_shard, assembly)
"""
