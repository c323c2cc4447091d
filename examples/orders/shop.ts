import { AckPolicy, jetstreamManager, RetentionPolicy } from "@nats-io/jetstream"
import { connect, nanos } from "@nats-io/transport-node"
import * as Outbox from "effect-idempotency/outbox"
import { Client } from "pg"
import type { Entry } from "./books.js"
import { databaseOf, type Name, names, type Order, type Servers, stream, type Topic } from "./messages.js"
import { createJournal } from "./services.js"

const open = async (url: string) => {
  const client = new Client(url)
  await client.connect()
  return client
}

/** Sets up the stream and the three databases, and gives a view of them from outside. */
export const openShop = async (servers: Servers) => {
  const nats = await connect({ servers: servers.nats, timeout: 60_000 })
  const manager = await jetstreamManager(nats, { timeout: 60_000 })
  const jetstream = manager.jetstream()
  await manager.streams.add({
    name: stream,
    subjects: names.map((name) => `${name}.*`),
    retention: RetentionPolicy.Workqueue,
    // JetStream would drop a repeat for two minutes. Here that is left to the inbox.
    duplicate_window: nanos(100)
  })

  const admin = await open(servers.postgres)
  const databases = new Map<Name, Client>()
  for (const name of names) {
    await admin.query(`CREATE DATABASE ${name}`)
    const database = await open(databaseOf(servers, name))
    await database.query(`${createJournal}; ${Outbox.migrationSql()}`)
    databases.set(name, database)
    await manager.consumers.add(stream, {
      durable_name: name,
      filter_subject: `${name}.*`,
      ack_policy: AckPolicy.Explicit,
      // How soon a killed service's messages come back.
      ack_wait: nanos(3000)
    })
  }
  await admin.end()

  const count = async (name: Name, table: string): Promise<number> =>
    (await databases.get(name)!.query(`SELECT count(*)::int FROM ${table}`)).rows[0].count
  const streamState = async () => (await manager.streams.info(stream)).state

  return {
    /** The envelope's id comes from the order, so that a second click is the same message. */
    checkOut: (order: Order) =>
      jetstream.publish(
        "orders.checkedOut" satisfies Topic,
        JSON.stringify({ id: `cart-${order.id}`, topic: "orders.checkedOut", payload: order })
      ),

    entryCount: (name: Name) => count(name, "journal"),

    /** Whether nothing more will happen: the stream was empty, then the outboxes, and nothing was published meanwhile. */
    isAtRest: async () => {
      const before = await streamState()
      if (before.messages > 0) return false
      for (const name of names) if ((await count(name, "idempotency_outbox")) > 0) return false
      return (await streamState()).last_seq === before.last_seq
    },

    /** How many messages the broker has taken, and how many deliveries it has made. */
    traffic: async () => {
      const consumers = await Promise.all(names.map((name) => manager.consumers.info(stream, name)))
      const deliveries = consumers.reduce((sum, { delivered }) => sum + delivered.consumer_seq, 0)
      return { published: (await streamState()).last_seq, deliveries }
    },

    entries: async (): Promise<Array<Entry>> => {
      const read = (database: Client) =>
        database.query<Entry>('SELECT order_id AS "orderId", entry, cents FROM journal')
      return (await Promise.all([...databases.values()].map(read))).flatMap(({ rows }) => rows)
    },

    close: () => Promise.all([nats.close(), ...[...databases.values()].map((database) => database.end())])
  }
}
