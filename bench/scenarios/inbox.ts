import type { Entry, Scenario } from "../harness/scenario.js"
import { postgres, postgresWith } from "../harness/stores.js"

const inbox: Entry = { name: "Inbox", role: "ours", module: "inbox/ours" }
const batch: Entry = { ...inbox, name: "Inbox.batch, 4 x 100", work: { variant: "batch", concurrency: 4 } }
const byHand: Entry = { name: "hand-written transaction", role: "floor", module: "inbox/floor" }
const onEffectSql: Entry = {
  ...inbox,
  name: "hand-written on @effect/sql",
  role: "reference",
  work: { variant: "by-hand" }
}
const polling: Entry = { name: "pg-transactional-outbox, polling", role: "peer", module: "inbox/pgTransactionalOutbox" }
const replication: Entry = {
  ...polling,
  name: "pg-transactional-outbox, replication",
  work: { variant: "replication" },
  store: postgresWith({ wal_level: "logical" })
}

export const inboxScenario: Scenario = {
  id: "target/inbox/postgres",
  title: "Inbox, 64 concurrent",
  store: postgres,
  work: { concurrency: 64 },
  entries: [inbox, batch, polling, replication, onEffectSql, byHand],
  comparisons: [
    { of: inbox.name, targets: { first: 2 } },
    { of: inbox.name, against: byHand.name, targets: { first: 0.7 } },
    { of: inbox.name, against: onEffectSql.name },
    { of: batch.name, against: byHand.name, targets: { first: 5 } }
  ]
}
