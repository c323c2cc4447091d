import type { Scenario } from "../harness/scenario.js"
import { brokers } from "./brokers.js"
import { bytes } from "./bytes.js"
import { guard } from "./guard.js"
import { http } from "./http.js"
import { inboxScenario } from "./inbox.js"
import { outbox } from "./outbox.js"
import { stored } from "./stored.js"
import { tierScenarios } from "./tiers.js"
import { wide } from "./wide.js"

/** Every scenario, in the order of the report. */
export const scenarios: ReadonlyArray<Scenario> = [
  guard,
  inboxScenario,
  outbox,
  http,
  tierScenarios,
  bytes,
  wide,
  brokers,
  stored
].flat()
