/* SPDX-License-Identifier: BSD-2-Clause */
/* machine.h on a real hart. */

#include <sbi/riscv_io.h>
#include <sbi/sbi_hfence.h>
#include <sbi/sbi_timer.h>

#include "opensbi.h"

void khv_machine_kick(struct khv_hart *hart)
{
	sbi_ipi_raw_send(hart->opensbis);
}

void khv_machine_doorbell(void)
{
	u64 doorbell	      = khv_peek(&khv.doorbell);
	struct khv_hart *hart = &khv.harts[(doorbell - 1) % KHV_MAX_HARTS];
	bool is_roots = doorbell && khv_peek(&hart->place) == KHV_HART_ROOT;

	if (is_roots && doorbell >> 32) {
		writel(doorbell >> 32, (void *)hart->file);
	} else if (is_roots) {
		/* Pairs with the exchange in khv_root_doorbell. */
		khv_set_bits(&hart->rung, 1);
		khv_machine_kick(hart);
	} else if (khv.doorbell_address) {
		/*
		 * writel fences earlier stores against the write; pairs with
		 * the module's exchange.
		 */
		writel(khv.doorbell_value, (void *)khv.doorbell_address);
	}
}

u32 khv_machine_read(u64 address)
{
	/*
	 * After a lock is taken, whose acquire need not order I/O; pairs with
	 * khv_machine_write.
	 */
	rmb();
	return readl((void *)address);
}

void khv_machine_write(u64 address, u32 value)
{
	writel(value, (void *)address);
	/* Before a lock is let go, whose release need not order I/O. */
	mb();
}

void khv_machine_send(u64 file, u32 identity)
{
	khv_machine_write(file, identity);
}

u64 khv_machine_milliseconds(void)
{
	return sbi_timer_value() / (sbi_timer_get_device()->timer_freq / 1000);
}

u64 khv_machine_ticks(void)
{
	return sbi_timer_value();
}

u64 khv_machine_tick_rate(void)
{
	return sbi_timer_get_device()->timer_freq;
}

/*
 * Without Sstc the two share the machine timer. OpenSBI takes each of its
 * interrupts for the guest's, so the guest's line is put right here.
 */
void khv_machine_set_timers(u64 guests, u64 own)
{
	if (!sbi_hart_has_extension(sbi_scratch_thishart_ptr(),
				    SBI_HART_EXT_SSTC)) {
		if (sbi_timer_value() >= guests) {
			csr_set(CSR_MIP, MIP_STIP);
		} else {
			csr_clear(CSR_MIP, MIP_STIP);
			own = MIN(own, guests);
		}
	}
	sbi_timer_get_device()->timer_event_start(own);
	csr_set(CSR_MIE, MIP_MTIP);
}

/*
 * Only csrs and csrc on mip: reading it and writing it back would latch the
 * hardware's SEIP.
 */
void khv_machine_raise_ipi(void)
{
	csr_set(CSR_MIP, MIP_SSIP);
}

void khv_machine_set_plic_line(bool high)
{
	if (high)
		csr_set(CSR_MIP, MIP_SEIP);
	else
		csr_clear(CSR_MIP, MIP_SEIP);
}

static void fence_pages(const struct khv_fence *fence)
{
	bool by_asid = fence->kind == KHV_SFENCE_ASID;

	if (!fence->size) {
		if (by_asid)
			asm volatile("sfence.vma x0, %0"
				     :
				     : "r"(fence->asid)
				     : "memory");
		else
			asm volatile("sfence.vma" : : : "memory");
		return;
	}
	for (u64 done = 0; done < fence->start % PAGE_SIZE + fence->size;
	     done += PAGE_SIZE) {
		u64 page = fence->start + done;

		if (by_asid)
			asm volatile("sfence.vma %0, %1"
				     :
				     : "r"(page), "r"(fence->asid)
				     : "memory");
		else
			asm volatile("sfence.vma %0" : : "r"(page) : "memory");
	}
}

void khv_machine_fence(const struct khv_fence *fence)
{
	if (fence->kind == KHV_FENCE_I) {
		RISCV_FENCE_I;
	} else if (fence->kind < KHV_HFENCE_FIRST) {
		fence_pages(fence);
	} else if (!misa_extension('H')) {
		return;
	} else if (fence->kind < KHV_HFENCE_VVMA) {
		__sbi_hfence_gvma_all();
	} else {
		/*
		 * hfence.vvma acts on the current VMID, and the caller means
		 * its own.
		 */
		u64 own = csr_swap(CSR_HGATP, fence->hgatp);

		__sbi_hfence_vvma_all();
		csr_write(CSR_HGATP, own);
	}
}

void khv_machine_flush(struct khv_range range)
{
	if (!sbi_hart_has_extension(sbi_scratch_thishart_ptr(),
				    SBI_HART_EXT_ZICBOM))
		return;
	/* cbo.flush, at a stride no larger than any cache block in use. */
	for (u64 at = range.base; at < range.base + range.size; at += 32)
		asm volatile(".insn i 0x0f, 2, x0, %0, 2"
			     :
			     : "r"(at)
			     : "memory");
	/*
	 * The blocks reach DRAM before the caller's next access, or its release
	 * of khv.lock.
	 */
	mb();
}

bool khv_machine_hgatp(u64 *hgatp)
{
	if (!misa_extension('H'))
		return false;
	*hgatp = csr_read(CSR_HGATP);
	return true;
}

u64 khv_machine_satp(void)
{
	return csr_read(CSR_SATP);
}

void khv_machine_wait_for_interrupt(void)
{
	wfi();
}
