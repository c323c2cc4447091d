import calculateSlot from "cluster-key-slot"
import type { Cluster, Redis } from "ioredis"
import type { Socket } from "node:net"

/** The sockets of those nodes that owe an answer. */
export const awaitedSockets = (nodes: ReadonlyArray<Redis>): Array<Socket> =>
  nodes.filter((node) => node.commandQueue.length > 0).map((node) => node.stream)

/** The address of the master that has a key, as far as the client knows. The key includes the client's prefix. */
export const masterOf = (cluster: Cluster, key: string): string => cluster.slots[calculateSlot(key)]?.[0] ?? ""
