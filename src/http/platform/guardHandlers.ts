import type { HttpApi } from "@effect/platform/HttpApi"
import type { Handlers } from "@effect/platform/HttpApiBuilder"
import type { HttpApiEndpoint } from "@effect/platform/HttpApiEndpoint"
import type { HttpApiGroup } from "@effect/platform/HttpApiGroup"
import type { HttpApiMiddleware } from "@effect/platform/HttpApiMiddleware"
import * as HttpApiSchema from "@effect/platform/HttpApiSchema"
import type { HttpRouter } from "@effect/platform/HttpRouter"
import * as Chunk from "effect/Chunk"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import type * as Scope from "effect/Scope"
import { type AnyHandlers, errorEncoder, hasMiddleware, wrapRoutes } from "../../compat/apiRoutes.js"
import type { Requirements, TransactionChoice } from "../../guard/Options.js"
import { toSettings } from "../Options.js"
import { KeyRequired, NeedsGuardHandlers } from "./endpoint.js"
import { guardApp, type GuardOptions } from "./guardApp.js"

/** What `guardHandlers` returns: a function to pipe a group's handlers through, once every endpoint has one. */
export type GuardHandlers<PE, PR, Needs> = <E, Provides, R, Left extends HttpApiEndpoint.Any>(
  handlers: Handlers<E, Provides, R, Left> &
    ([PE] extends [NoInfer<E>] ? unknown : "principal fails with an error that neither the API nor the group declares")
) => Effect.Effect<
  Handlers<E, Provides, Exclude<R, NeedsGuardHandlers> | Exclude<PR, Provides | HttpRouter.Provided> | Needs, Left>,
  never,
  Scope.Scope
>

/**
 * Guards a group's `idempotent` endpoints. The guard sits inside all of the API's middleware, whatever their order, so
 * a replay never skips authentication, and `principal` sees what the API's and the group's middleware provide.
 *
 * @example
 * HttpApiBuilder.group(api, "payments", (handlers) =>
 *   handlers.handle("pay", pay).pipe(HttpTier.guardHandlers(api, { name: "shop", principal: CurrentUser }))
 * )
 */
export const guardHandlers = <
  Id extends string,
  Groups extends HttpApiGroup.Any,
  ApiError,
  ApiR,
  PE = never,
  PR = never,
  T extends TransactionChoice = never
>(
  api: HttpApi<Id, Groups, ApiError, ApiR>,
  options: GuardOptions<PE, PR, T>
): GuardHandlers<PE, PR, Requirements<T> | HttpApiMiddleware.Without<ApiR | HttpApiGroup.ErrorContext<Groups>>> => {
  const settings = toSettings(options)
  const guardAll = Effect.fnUntraced(function* (handlers: AnyHandlers) {
    if (!Chunk.some(handlers.handlers, (item) => hasMiddleware(item, NeedsGuardHandlers))) {
      return yield* Effect.dieMessage(
        `guardHandlers has nothing to guard in the group "${handlers.group.identifier}". Pipe an endpoint through HttpTier.idempotent()`
      )
    }
    const respond = yield* errorEncoder(api)
    return yield* wrapRoutes(handlers, NeedsGuardHandlers, (app, { annotations, payloadSchema }) => {
      const ast = Option.getOrUndefined(payloadSchema)?.ast
      const upload = ast && (HttpApiSchema.getMultipart(ast) ?? HttpApiSchema.getMultipartStream(ast))
      return guardApp(
        { app, respond, principal: options.principal, maxBodySize: upload?.maxTotalSize },
        { ...settings, required: Context.unsafeGet(annotations, KeyRequired), methods: undefined }
      )
    })
  })
  return guardAll as never
}
