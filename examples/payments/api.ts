import {
  HttpApi,
  HttpApiEndpoint,
  HttpApiError,
  HttpApiGroup,
  HttpApiMiddleware,
  HttpApiSchema,
  HttpApiSecurity
} from "@effect/platform"
import { Context, Schema } from "effect"
import * as HttpTier from "effect-idempotency/http"

export class Account extends Context.Tag("Account")<Account, string>() {}

export class Authentication extends HttpApiMiddleware.Tag<Authentication>()("Authentication", {
  provides: Account,
  failure: HttpApiError.Unauthorized,
  security: { bearer: HttpApiSecurity.bearer }
}) {}

export const Order = Schema.Struct({ cents: Schema.Int.pipe(Schema.positive()), card: Schema.NonEmptyString })
export type Order = typeof Order.Type

export const Payment = Schema.Struct({ id: Schema.String, cents: Schema.Int, paidAt: Schema.Date })
export type Payment = typeof Payment.Type

/** Final: 402 is stored, so a retry hears the same without the card being tried again. */
export class CardDeclined extends Schema.TaggedError<CardDeclined>()(
  "CardDeclined",
  { reason: Schema.String },
  HttpApiSchema.annotations({ status: 402 })
) {}

const pay = HttpApiEndpoint.post("pay", "/payments")
  .setPayload(Order)
  .addSuccess(Payment, { status: 201 })
  .addError(CardDeclined)
  .pipe(HttpTier.idempotent({ required: true }))

const list = HttpApiEndpoint.get("list", "/payments").addSuccess(Schema.Array(Payment))

export const api = HttpApi.make("payments").add(
  HttpApiGroup.make("payments").add(pay).add(list).middleware(Authentication)
)
