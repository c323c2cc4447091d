import { afterAll, beforeAll } from "vitest"
import { type Server, startPostgres } from "../../../scripts/servers/index.js"
import type { Broker } from "./brokers.js"

/** One broker and one Postgres for a whole file. */
export const shareServers = <B extends Broker>(start: () => Promise<B>) => {
  let broker: B | undefined
  let postgres: Server | undefined
  beforeAll(() => Promise.all([start().then((it) => (broker = it)), startPostgres().then((it) => (postgres = it))]))
  afterAll(() => Promise.all([broker?.stop(), postgres?.stop()]))
  return { broker: () => broker!, postgres: () => postgres! }
}
