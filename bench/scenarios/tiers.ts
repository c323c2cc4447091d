import type { Scenario } from "../harness/scenario.js"
import type { Field } from "./field.js"
import { floor, onMemory, onRedis, oursAs } from "./field.js"

const bare = oursAs("bare guard", "guard", "reference")
const tiers = [oursAs("queue", "queue"), oursAs("event", "event"), oursAs("command, no fingerprint", "command")]
// A fingerprint's cost is not the tier's, so the bare guard pays it too.
const bareWithFingerprint = oursAs("bare guard, same fingerprint", "guard-fingerprint", "reference")
const command = oursAs("command", "command-fingerprint")
const targets = { first: 0.85, duplicate: 0.85 }

const scenario = ({ id, name, store }: Field): Scenario => ({
  id: `target/tiers/${id}`,
  title: `Tiers, ${name}`,
  store,
  work: { concurrency: 64 },
  stretch: 0.8,
  entries: [bare, ...tiers, bareWithFingerprint, command, floor],
  comparisons: [
    ...tiers.map((tier) => ({ of: tier.name, against: bare.name, targets })),
    { of: command.name, against: bareWithFingerprint.name, targets }
  ]
})

export const tierScenarios: ReadonlyArray<Scenario> = [scenario(onMemory), scenario(onRedis)]
