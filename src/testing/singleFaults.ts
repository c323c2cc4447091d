import * as Arr from "effect/Array"
import { type Event, only } from "./cluster/Log.js"
import type { Delivery, Schedule } from "./schedules.js"

const inOrder = (messages: number): Array<Delivery> =>
  Arr.makeBy(messages, (message) => ({ message, after: "1 minute" }))

/** Each message once, in order, with no fault. */
export const calmSchedule = (messages: number): Schedule => ({ deliveries: inOrder(messages) })

/**
 * The single faults that chance must not be left to find: for each message, a duplicate after it and one beside it,
 * then a crash at each step that it took in the calm run.
 */
export function* singleFaults(messages: number, calmRun: ReadonlyArray<Event>): Generator<Schedule> {
  const calm = inOrder(messages)
  for (const delivery of calm) {
    const { message } = delivery
    yield { deliveries: calm.toSpliced(message + 1, 0, delivery) }
    yield { deliveries: calm.toSpliced(message + 1, 0, { message, worker: 1 }) }
  }
  const starts = only(calmRun, "Delivered")
  for (const delivery of calm) {
    const first = starts.findIndex(({ message }) => message === delivery.message)
    const own = calmRun.slice(starts[first]!.index, starts[first + 1]?.index)
    const steps = 2 * (only(own, "Sent").length + only(own, "Effect").length)
    for (let step = 0; step < steps; step++) {
      yield { deliveries: calm.with(delivery.message, { ...delivery, fault: { _tag: "Crash", step } }) }
    }
  }
}
