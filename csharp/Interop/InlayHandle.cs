using System;
using System.Runtime.InteropServices;

namespace Inlay.Interop
{
    /// <summary>
    /// Owns a handle or memory of the library. It ends once it is disposed or collected, no call has a lease on it, and
    /// no other handle needs it. So <c>Dispose</c> never waits, and is safe on any thread and in any order.
    /// </summary>
    public sealed class InlayHandle : SafeHandle
    {
        private readonly Func<IntPtr, int> destroy;
        private readonly Lease[] needs;
        // A SafeHandle would go on giving leases after its Dispose, for as long as any is left.
        private volatile bool isDisposed;

        private InlayHandle(Func<IntPtr, int> destroy, int needCount) : base(IntPtr.Zero, true)
        {
            this.destroy = destroy;
            needs = new Lease[needCount];
        }

        /// <inheritdoc/>
        public override bool IsInvalid => handle == IntPtr.Zero;

        /// <summary>Owns the result of the call that this thread has just made, or throws its error.</summary>
        /// <param name="created">What a create, open or alloc call returned.</param>
        /// <param name="destroy">The call that ends it.</param>
        /// <param name="needs">What must last until after that, such as its weights and its workspace.</param>
        public static InlayHandle Own(IntPtr created, Func<IntPtr, int> destroy, params InlayHandle[] needs)
        {
            InlayHandle owner = Adopt(created, destroy, needs);
            try
            {
                return Calls.Check(owner);
            }
            catch
            {
                owner.Dispose();
                throw;
            }
        }

        /// <summary>The same for what does not come from the library.</summary>
        internal static InlayHandle Adopt(IntPtr value, Func<IntPtr, int> destroy, params InlayHandle[] needs)
        {
            var owner = new InlayHandle(destroy, needs.Length);
            owner.SetHandle(value);
            for (int index = 0; index < needs.Length && !owner.IsInvalid; index++)
            {
                owner.needs[index] = needs[index].Use();
            }
            return owner;
        }

        /// <summary>Keeps the handle, and all that it needs, until the result is disposed.</summary>
        /// <exception cref="ObjectDisposedException">It has been disposed.</exception>
        public Lease Use()
        {
            if (isDisposed)
            {
                throw new ObjectDisposedException(null, "This Inlay object has been disposed.");
            }
            bool isAdded = false;
            DangerousAddRef(ref isAdded);
            return new Lease(this);
        }

        /// <inheritdoc/>
        protected override void Dispose(bool disposing)
        {
            isDisposed = true;
            base.Dispose(disposing);
        }

        /// <inheritdoc/>
        protected override bool ReleaseHandle()
        {
            bool isDestroyed = destroy(handle) == 0;
            foreach (Lease need in needs)
            {
                need.Dispose();
            }
            return isDestroyed;
        }

        /// <summary>A handle in use. Dispose it exactly once.</summary>
        public readonly struct Lease : IDisposable
        {
            private readonly InlayHandle? owner;

            internal Lease(InlayHandle owner) => this.owner = owner;

            /// <summary>What the calls in <see cref="Native"/> take.</summary>
            public IntPtr Value => owner?.handle ?? IntPtr.Zero;

            /// <inheritdoc/>
            public void Dispose() => owner?.DangerousRelease();
        }
    }
}
