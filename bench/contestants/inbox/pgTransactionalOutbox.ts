// It stores a message and lets a listener run the handler, so a first run lasts until that handler has written.
import { setTimeout as sleep } from "node:timers/promises"
import type { GeneralMessageHandler, MessageProcessingDbClientStrategy } from "pg-transactional-outbox"
import {
  createReplicationFullConcurrencyController,
  DatabaseSetup,
  getDisabledLogger,
  initializeMessageStorage,
  initializePollingMessageListener,
  initializeReplicationMessageListener
} from "pg-transactional-outbox"
import type { Open } from "../../harness/contestant.js"
import { loops } from "../../harness/loops.js"
import { Workload } from "../../harness/workload.js"
import { openPool } from "../clients.js"
import { audited, insertEntry } from "./ledger.js"

const setup = {
  outboxOrInbox: "inbox",
  database: "postgres",
  schema: "public",
  table: "peer_inbox",
  listenerRole: "postgres",
  nextMessagesName: "next_inbox_messages",
  publication: "inbox_publication",
  replicationSlot: "inbox_slot"
} as const

const settings = {
  dbSchema: setup.schema,
  dbTable: setup.table,
  // Both protections cost it time, and its README lets them be switched off.
  enableMaxAttemptsProtection: false,
  enablePoisonousMessageProtection: false,
  dbPublication: setup.publication,
  dbReplicationSlot: setup.replicationSlot,
  nextMessagesFunctionName: setup.nextMessagesName,
  nextMessagesPollingIntervalInMs: 1,
  // Now and then a polled message is left locked, and at the default of 5 s that one would set the round's length.
  nextMessagesLockInMs: 200
}

const open: Open = async (setting) => {
  const workload = new Workload(setting)
  const replication = setting.variant === "replication"
  const logger = getDisabledLogger()
  const config = { outboxOrInbox: setup.outboxOrInbox, dbListenerConfig: { connectionString: setting.url }, settings }
  const [storePool, handlerPool] = [openPool(setting), openPool(setting)]
  await storePool.query(DatabaseSetup.dropAndCreateTable(setup))
  if (replication) {
    await storePool.query(DatabaseSetup.setupReplicationCore(setup))
    await storePool.query(DatabaseSetup.setupReplicationSlot(setup))
  } else {
    await storePool.query(DatabaseSetup.createPollingFunction(setup) + DatabaseSetup.setupPollingIndexes(setup))
  }

  const waiting = new Map<string, () => void>()
  const handler: GeneralMessageHandler = {
    handle: async (message, client) => {
      await client.query(insertEntry, [workload.charge((message.payload as { order: number }).order).order])
      waiting.get(message.id)?.()
      waiting.delete(message.id)
    }
  }
  const messageProcessingDbClientStrategy: MessageProcessingDbClientStrategy = {
    getClient: () => handlerPool.connect(),
    shutdown: async () => {}
  }
  const poll = (): (() => Promise<void>) =>
    initializePollingMessageListener(config, handler, logger, {
      messageProcessingDbClientStrategy,
      batchSizeStrategy: async () => setting.concurrency
    })[0]
  const stopReplication = replication
    ? initializeReplicationMessageListener(config, handler, logger, {
        messageProcessingDbClientStrategy,
        concurrencyStrategy: createReplicationFullConcurrencyController()
      })[0]
    : undefined

  const storeMessage = initializeMessageStorage(config, logger)
  const store = (order: number): Promise<void> =>
    storeMessage(
      {
        id: workload.key(order),
        aggregateType: "order",
        aggregateId: String(order),
        messageType: "charge",
        concurrency: "parallel",
        payload: { order }
      },
      storePool
    )
  const storeAndAwaitHandler = (order: number): Promise<unknown> =>
    Promise.all([new Promise<void>((resolve) => waiting.set(workload.key(order), resolve)), store(order)])

  return audited(setting, {
    run: async (phase, budget) => {
      // Polling between rounds would slow the other contestants.
      const stopPolling = replication ? undefined : poll()
      const call = phase === "first" ? storeAndAwaitHandler : store
      const sample = await workload.measure(phase, budget, loops(setting.concurrency, call))
      while (handlerPool.idleCount < handlerPool.totalCount) await sleep(1)
      await stopPolling?.()
      return sample
    },
    close: async () => {
      await stopReplication?.()
      await Promise.all([storePool.end(), handlerPool.end()])
    }
  })
}

export default open
