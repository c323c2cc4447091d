import * as Schema from "effect/Schema"

/** A message cannot be stored as it is. Nothing of that call was enqueued, and the transaction is still usable. */
export class InvalidMessage extends Schema.TaggedError<InvalidMessage>()("InvalidMessage", {
  /** The message's place in the call's list. */
  index: Schema.Number,
  message: Schema.String
}) {}

/** There is no open transaction to enqueue in. Nothing was enqueued. */
export class NoTransaction extends Schema.TaggedError<NoTransaction>()("NoTransaction", {
  message: Schema.String
}) {}
