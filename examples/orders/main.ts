// Three services and their relays, killed at random while orders flow:
// npm run example:orders -- [--orders 600] [--kills 6] [--no-inbox]
import { randomInt } from "node:crypto"
import { setTimeout as sleep } from "node:timers/promises"
import { parseArgs } from "node:util"
import { startNats, startPostgres } from "../../scripts/servers/index.js"
import { audit } from "./books.js"
import { Supervised } from "./cluster.js"
import { names, type Order } from "./messages.js"
import { openShop } from "./shop.js"

const { values: flags } = parseArgs({
  options: {
    orders: { type: "string", default: "600" },
    kills: { type: "string", default: "6" },
    "no-inbox": { type: "boolean", default: false }
  }
})
const [orderCount, killCount] = [Number(flags.orders), Number(flags.kills)]
if (!Number.isInteger(orderCount) || !Number.isInteger(killCount) || killCount < 1 || orderCount < killCount) {
  console.error("--kills must be a whole number from 1, and --orders one that is no smaller")
  process.exit(2)
}

const orders = Array.from({ length: orderCount }, (_, id): Order => ({
  id,
  cents: randomInt(100, 10_000),
  address: id % 8 === 7 ? "Atlantis" : "Lisbon"
}))

console.log("Starting Postgres, NATS, three services and three relays")
const [postgres, nats] = await Promise.all([startPostgres(), startNats()])
const servers = { postgres: postgres.url, nats: nats.url }
const shop = await openShop(servers)
const processes = names.flatMap((name) =>
  (["service", "relay"] as const).map((job) => new Supervised({ name, job, servers, inbox: !flags["no-inbox"] }))
)

/** Waits on progress rather than on time, so that a slow machine changes nothing. */
const until = async (condition: () => boolean | Promise<boolean>) => {
  while (!(await condition())) {
    for (const each of processes) each.checkStarts()
    await sleep(100)
  }
}

try {
  await until(() => processes.every((each) => each.isReady))
  let kills = 0
  let spared: Array<Supervised> = []
  // A wave of orders for each kill, so that every kill falls on a system at work.
  for (let wave = 0; wave < killCount; wave++) {
    if (spared.length === 0) spared = [...processes]
    const victim = spared.splice(randomInt(spared.length), 1)[0]!
    const { job, name } = victim.role
    await until(() => victim.isReady)

    const before = await shop.entryCount(name)
    const [from, to] = [wave, wave + 1].map((edge) => Math.floor((edge * orderCount) / killCount)) as [number, number]
    const batch = orders.slice(from, to)
    // One customer in ten clicks twice.
    await Promise.all([...batch, ...batch.filter(({ id }) => id % 10 === 0)].map(shop.checkOut))
    const share = randomInt(Math.ceil(batch.length / 2))
    await until(async () => (await shop.entryCount(name)) > before + share || shop.isAtRest())
    if (await victim.kill()) console.log(`${to} orders in: SIGKILL ${++kills}, the ${name} ${job}`)
  }
  await until(shop.isAtRest)

  const { deliveries, published } = await shop.traffic()
  const { balanced, report } = audit(orders, await shop.entries())
  console.log(`\n${orderCount} orders, ${kills} SIGKILLs, ${published} messages, ${deliveries} deliveries\n\n${report}`)
  process.exitCode = balanced ? 0 : 1
} finally {
  await Promise.all([shop.close(), ...processes.map((each) => each.stop())])
  await Promise.all([postgres.stop(), nats.stop()])
}
